"""Numbers that are features already: rows of an array, or what a frozen backbone gives."""

from unskew.inputs.input import Input


class Vectors(Input):
    name = "vectors"
    is_features = True

    @property
    def backbone(self) -> str:
        return "mlp"

    def describe(self, shape: tuple[int, ...]) -> str:
        return f"vectors of {shape[0]} features"
