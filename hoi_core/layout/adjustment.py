"""What a user says about the product's size and place."""

from pydantic import BaseModel, ConfigDict


class Adjustment(BaseModel):
    model_config = ConfigDict(frozen=True)

    scale: float = 1
    rotate: float = 0  # degrees, clockwise
    height_cm: float | None = None  # the product's
    object_height_cm: float | None = None  # the old object's
    shift: tuple[float, float] | None = None  # right and down, in shares of the product's width and height

    @classmethod
    def of(cls, video: BaseModel, product: BaseModel) -> "Adjustment":
        """Takes the columns of these names from a video's row and a product's."""
        cells = dict(video) | dict(product)
        return cls.model_validate(cells if cells["height_cm"] else cells | {"object_height_cm": None})

    @property
    def hashed(self) -> tuple[object, ...]:
        """The values for a fingerprint. Later fields count only when set, so that earlier results keep their hashes."""
        later = self.model_dump(exclude={"scale", "rotate"}, exclude_none=True)
        return (self.scale, self.rotate, later) if later else (self.scale, self.rotate)
