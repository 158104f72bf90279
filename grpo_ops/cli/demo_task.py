"""The demo's task: a long prompt, which a group shares, and an answer that can be checked."""

import random
import re
from typing import Any, NamedTuple

NAMES = (
    "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Nick Olga Paul Rose Sam Tina Victor".split()
)
JOBS = (
    "baker doctor farmer pilot nurse painter lawyer teacher driver singer dentist tailor judge chef miner poet".split()
)
CITIES = (
    "Paris London Berlin Madrid Rome Vienna Dublin Oslo Cairo Tokyo Boston Sydney Toronto Athens Delhi Lima".split()
)
RESIDENTS = 12


class Task(NamedTuple):
    directory: str
    job: str
    city: str

    @classmethod
    def draw(cls, generator: random.Random) -> "Task":
        people = list(zip(*(generator.sample(words, RESIDENTS) for words in (NAMES, JOBS, CITIES)), strict=True))
        directory = "\n".join(f"{name} is a {job} and lives in {city}." for name, job, city in people)
        return cls(directory, *generator.choice(people)[1:])

    @property
    def question(self) -> str:
        return f"Where does the {self.job} live?"

    def prompt(self, tokenizer: Any) -> str:
        text = f"Here is a list of people.\n\n{self.directory}\n\n{self.question} Answer in one sentence."
        if tokenizer.chat_template is None:
            return f"{text}\n"
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
        )

    def reward(self, answer: str, finished: bool) -> float:
        """Half for naming the right city and no other, and half for then being this whole sentence and no more."""
        if set(re.findall(r"\w+", answer)) & set(CITIES) != {self.city}:
            return 0.0
        return 1.0 if finished and answer.strip() == f"The {self.job} lives in {self.city}." else 0.5
