"""Free text, such as a report or a note. It is read as a sentence encoder's vector."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from unskew.inputs.vectors import Vectors

if TYPE_CHECKING:
    from unskew.inputs.spec import InputSpec


class Texts(Vectors):
    name = "text"
    is_in_tables = True

    def describe(self, shape: tuple[int, ...]) -> str:
        return f"texts, as vectors of {shape[0]} features"

    def preprocessing(self, spec: "InputSpec") -> Iterator[str]:
        yield (
            "Embed each text with the run's text_model, which the graph lacks, and scale the "
            "vector to length 1. Cut a text that is too long for it into windows, and first "
            "average their vectors by their numbers of tokens."
        )
        yield f"The input is float32 of shape (batch, {spec.shape[0]})."

    def metadata(self, spec: "InputSpec") -> dict[str, str]:
        return {}
