"""The result of searching one shot for the held object."""

from pydantic import BaseModel

from hoi_core.tracking.target import Box

MIN_SCORE = 0.1  # below it nothing counts as held
SURE_SCORE = 0.25  # about the most that contact gives without motion
RIVAL_SHARE = 0.8  # of the best score


class Candidate(BaseModel):
    frame: int
    box: Box
    label: str  # the detector's, and often wrong
    score: float


class Finding(BaseModel):
    candidates: list[Candidate]  # best first

    @property
    def held(self) -> Candidate | None:
        return self.candidates[0] if self.candidates and self.candidates[0].score >= MIN_SCORE else None

    @property
    def is_doubtful(self) -> bool:
        """Whether something is held, but the evidence is weak, or about as strong for something else."""
        if not self.held:
            return False
        has_rival = any(other.score >= RIVAL_SHARE * self.held.score for other in self.candidates[1:])
        return has_rival or self.held.score < SURE_SCORE

    def why_none(self, text: str | None) -> str:
        if text:
            return f"the detector saw no {text!r}"
        seen = ", ".join(dict.fromkeys(candidate.label for candidate in self.candidates))
        return "the detector saw nothing in a person's hand" + (f" (not held: {seen})" if seen else "")
