"""What the routes of every API share. It imports none of them."""
