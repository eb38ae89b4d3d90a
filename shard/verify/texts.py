"""Seeded sentences. A trained model amplifies rounding on random tokens, and much less on language."""

import random

from shard.text import Vocabulary
from shard.verify.streamed import Text

_PARTS = (
    "A baker|Doctors|Every sailor|Her uncle|Monks|Our teacher|Some children|The mayor|Two farmers|You",
    "bought|carried|counted|found|hid|lost|painted|sold|weighed",
    "three|seven|twelve|40|65|a few|many|no",
    "apples|bells|books|candles|horses|letters|maps|ropes|violins",
    "at the market|before dawn|behind the mill|in Lisbon|last winter|near the harbour|on Monday",
)
_ENDINGS = (". ", ". ", ", and nobody knew why. ", ", as the law required. ", ".\n")
_LEAST_WORDS = len(_PARTS)  # in a sentence


def make_text(vocabulary: Vocabulary, vocab_size: int, number: int, length: int) -> Text:
    """Neighbouring numbers give texts that differ from their first word on."""
    chance = random.Random(number)
    subjects, *others = (part.split("|") for part in _PARTS)
    text = ""
    for count in range(length // _LEAST_WORDS + 1):
        subject = chance.choice(subjects) if count else subjects[number % len(subjects)]
        text += " ".join([subject, *map(chance.choice, others)]) + chance.choice(_ENDINGS)
    return tuple(token % vocab_size for token in vocabulary.encode(text)[:length])
