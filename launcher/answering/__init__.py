"""The commands and the HTTP side for question answering, composed of the parts that generation uses."""
