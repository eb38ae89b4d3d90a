"""How a byte-level vocabulary spells bytes: a visible one as itself, and the others from U+0100 on."""

_UNSEEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]

LETTER_OF = {byte: chr(0x100 + _UNSEEN.index(byte) if byte in _UNSEEN else byte) for byte in range(256)}
BYTE_OF = {letter: byte for byte, letter in LETTER_OF.items()}
