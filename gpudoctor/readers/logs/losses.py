"""Find a loss that turns NaN or infinite and stays so."""

import re
from itertools import product

from msgspec import Struct

from gpudoctor.model.output import BadLoss
from gpudoctor.readers.logs.progress import Count
from gpudoctor.readers.text.prefixes import LogLine, quote

_VALUE = r"[\"']?[ =:]+(?:tensor)?[\"'(\[]?[-+]?(?:(nan|inf)(?:inity)?\b|(\d[\d.]*))"
_LOSS = re.compile(rf"loss{_VALUE}")
_GRADIENT = re.compile(rf"grad(?:ient)?[ _-]?norm{_VALUE}")
# A validation set that is empty gives NaN while the training is well, and a best loss starts at infinity.
_NOT_THE_TRAINING_LOSS = re.compile(r"(?<![a-z])(?:val|eval|test|dev\b|best|min)")
_VALIDATION = re.compile(rf"(?<![a-z])(?:val(?:id(?:ation)?)?|eval|dev|test)[ _/-]loss{_VALUE}")
_CHECKPOINT = re.compile(
    r"\b(?:sav(?:ed|ing)|wrote)\b.{0,30}(?:checkpoint|ckpt|\.pth?\b)|checkpoint.{0,30}\b(?:saved|written)"
)
# Each spelling is a mark of its own. Given one with optional parts, Hyperscan stops at every "loss" in a log.
_SPELLINGS = product(
    ("loss", "norm"), ("[ =:'\"]",), ("", "[ =:]", "[ =:][ =]"), ("", "['\"]"), ("nan", "inf")
)
SKIM_MARKS = (
    *(f"(?i:{''.join(parts)})" for parts in _SPELLINGS),
    "(?i:sav(?:ed|ing) (?:model )?checkpoint|checkpoint saved)",
)
_READ = 2000  # Characters of a line.
_REPORTS_OF_A_LOSS = 3
_REPORTS_OF_AN_EPOCH = 2
_REPORTS_OF_A_GRADIENT = 20  # fp16 skips a step for each halving of its loss scale, which may start at 2**32.


class _Stretch(Struct):
    """Lines in a row whose loss or gradient is bad."""

    loss: BadLoss
    start: int
    stop: int | None = None  # The position of the good line that ended it.
    bad_losses: int = 0
    bad_gradients: int = 0
    bad_epochs: int = 0  # Lines that give the loss of a whole epoch.
    spoils_validation: bool = False  # So the weights are bad, and not only one batch.


class Losses:
    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._checkpoint: str | None = None
        self._was_good = False
        self._gradient_was_good = False
        self._validation_was_good = False

    def feed(self, line: LogLine, count: Count, position: int) -> None:
        text = line.text[:_READ].lower()
        self._follow_training(line, text, count, position)
        if "loss" in text and (validation := _VALIDATION.search(text)):
            self._follow_validation(is_bad=bool(validation[1]))

    @property
    def _current(self) -> _Stretch | None:
        return next((one for one in self._stretches[-1:] if one.stop is None), None)

    def _follow_validation(self, is_bad: bool) -> None:
        self._validation_was_good |= not is_bad
        if current := self._current:
            current.spoils_validation = is_bad and self._validation_was_good

    def _follow_training(self, line: LogLine, text: str, count: Count, position: int) -> None:
        loss, gradient = _training_value(_LOSS, text), _training_value(_GRADIENT, text)
        if not (loss or gradient):
            if _CHECKPOINT.search(text):
                self._checkpoint = quote(line.text)
            return
        current = self._current
        bad_gradient = bool(gradient and gradient[1])
        # Transformers' Trainer logs a loss of 0 in place of NaN.
        bad_loss = bool(loss and (loss[1] or (bad_gradient and not loss[2].strip("0."))))
        self._gradient_was_good |= bool(gradient) and not bad_gradient
        if bad_loss or (bad_gradient and self._gradient_was_good):
            current = current or self._begin(
                line, count, position, "loss" if loss and loss[1] else "gradient norm"
            )
            is_news = count.move is not None or not count.numbers  # Each rank may print the same step.
            current.bad_losses += bad_loss and is_news
            current.bad_gradients += is_news
            current.bad_epochs += bad_loss and is_news and count.epoch is not None and count.step is None
        elif loss or (current and not current.bad_losses):
            self._was_good = True
            if current and _lasted(current):
                current.stop = position
            elif current:
                self._stretches.pop()

    def bad_to_the_end_of(self, span: range) -> BadLoss | None:
        for one in reversed(self._stretches):
            if one.start in span and (one.stop is None or one.stop >= span.stop) and _lasted(one):
                return one.loss
        return None

    def _begin(self, line: LogLine, count: Count, position: int, name: str) -> _Stretch:
        loss = BadLoss(
            name=name,
            citation=line.cite(),
            place=count.place,
            checkpoint=self._checkpoint,
            was_good=self._was_good,
        )
        self._stretches.append(_Stretch(loss, position))
        return self._stretches[-1]


def _training_value(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    found = pattern.search(text)
    return found if found and not _NOT_THE_TRAINING_LOSS.search(text, 0, found.start()) else None


def _lasted(stretch: _Stretch) -> bool:
    if stretch.spoils_validation or stretch.bad_epochs >= _REPORTS_OF_AN_EPOCH:
        return True
    return stretch.bad_losses >= _REPORTS_OF_A_LOSS or stretch.bad_gradients >= _REPORTS_OF_A_GRADIENT
