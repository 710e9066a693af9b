"""Speech recognition with CTC."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require
from tfadv.io.audio import FULL_SCALE
from tfadv.tasks import choices, drawing
from tfadv.tasks.base import Task, Terms, attacked_first, check_metric
from tfadv.victims.graph.logits import Model, class_logits

_SPACES = (" ", "|")
_OTHER_FRAMES = 0.3  # A frame that cannot split a word counts this share of one that can.


class Transcripts(NamedTuple):
    """Labels, as `Speech` has read them."""

    text: tf.Tensor  # (batch,)
    tokens: tf.SparseTensor  # (batch, characters), numbered without the blank


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Speech(Task):
    """Outputs are CTC scores `(batch, frames, tokens)`, decoded greedily. Labels are strings.

    Args:
        vocabulary: each output's character, in order; a space or `"|"` separates words. The blank's entry may be
            anything, or left out. Longer entries, such as `"<unk>"`, print nothing.
        blank: the blank's index among the outputs; -1 is the last.
        metric: `"wer"` or `"cer"`.
        from_logits: whether the outputs are logits or log-probabilities, and not probabilities. `None` finds out.
    """

    vocabulary: Sequence[str]
    blank: int = 0
    metric: str = "wer"
    from_logits: bool | None = None

    higher_is_better: ClassVar[bool] = False
    kind: ClassVar[str] = "speech"
    spatial_labels: ClassVar[bool] = False
    audio: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_metric(self.metric, ("wer", "cer"))
        vocabulary: Any = self.vocabulary
        if isinstance(vocabulary, dict):  # A tokeniser maps each token to its index.
            vocabulary = sorted(vocabulary, key=vocabulary.__getitem__)
        object.__setattr__(self, "vocabulary", tuple(map(str, vocabulary)))
        if sum(len(token) > 1 and token[0] not in "<[" for token in self.vocabulary) > 1:  # One may be the blank.
            raise ValueError("The vocabulary must hold single characters and <special> tokens, and not subwords.")

    @property
    def total_failure(self) -> float:
        return 1.0

    def check_label(self, label: Any) -> Any:
        return label.encode() if isinstance(label, str) else label if isinstance(label, bytes) else np.asarray(label)

    def run(self, model: Model, x: tf.Tensor | None) -> tf.Tensor:
        """Returns log-probabilities, with the blank moved to the end."""
        outputs, size = model(x), len(self.vocabulary)
        if outputs.shape.rank != 3 or outputs.shape[-1] not in (size, size + 1):
            raise ValueError(f"Speech needs outputs (batch, frames, {size}) for this vocabulary, not {outputs.shape}.")
        order = list(range(outputs.shape[-1]))
        if not -len(order) <= self.blank < len(order):
            raise ValueError(f"blank={self.blank} is not one of the model's {len(order)} outputs.")
        order.append(order.pop(self.blank))
        return tf.gather(tf.nn.log_softmax(class_logits(outputs, self.from_logits)), order, axis=-1)

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> Transcripts:
        if labels.dtype != tf.string:
            raise ValueError(
                f"Speech labels are transcripts, one string for each clip, but these are {labels.dtype.name}."
            )
        alphabet, text = self._alphabet(outputs), tf.reshape(labels, [-1])
        letters = "".join(alphabet)
        if letters.isupper() or letters.islower():
            text = (tf.strings.upper if letters.isupper() else tf.strings.lower)(text, encoding="utf-8")
        text = _tidy(text)
        characters = tf.strings.unicode_split(text, "UTF-8")
        matches = characters.values[:, None] == tf.constant(alphabet)
        unknown = characters.values[~tf.reduce_any(matches, 1)]
        require(tf.size(unknown) == 0, "A transcript holds {}, which the model's vocabulary lacks.", unknown[:1])
        tokens = characters.with_values(tf.argmax(matches, 1, tf.int32))
        # CTC puts a blank between two equal characters.
        doubled = tf.reduce_sum(tf.cast(tokens[:, 1:] == tokens[:, :-1], tf.int64), 1)
        needed, frames = tf.reduce_max(tokens.row_lengths() + doubled), tf.shape(outputs, tf.int64)[1]
        require(needed <= frames, "A transcript is too long for its clip: it needs {} frames of {}.", needed, frames)
        return Transcripts(text, tokens.to_sparse())

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        best = tf.argmax(outputs, -1, tf.int32)
        repeated = best == tf.pad(best, [[0, 0], [1, 0]], constant_values=-1)[:, :-1]
        pieces = tf.where(repeated, "", tf.gather([*self._alphabet(outputs), ""], best))
        return _tidy(tf.strings.reduce_join(pieces, 1))

    def statistics(self, outputs: tf.Tensor, labels: Transcripts) -> tf.Tensor:
        """`(batch, 4)`: word errors, words, character errors and characters."""
        heard, columns = self.predict(outputs), []
        for split in (tf.strings.split, lambda text: tf.strings.unicode_split(text, "UTF-8")):
            truth = split(labels.text)
            errors = tf.edit_distance(split(heard).to_sparse(), truth.to_sparse(), normalize=False)
            columns += [errors, tf.cast(truth.row_lengths(), tf.float32)]
        return tf.stack(columns, 1)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        rates = statistics[..., ::2] / tf.maximum(statistics[..., 1::2], 1)
        return attacked_first({"wer": rates[..., 0], "cer": rates[..., 1]}, self.metric)

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        return super().caption(np.asarray(answer).item())

    def loss(self, outputs: tf.Tensor, labels: Transcripts) -> tf.Tensor:
        return tf.cast(_ctc(outputs, labels.tokens).loss, tf.float32)

    def terms(self, outputs: tf.Tensor, labels: Transcripts, targeted: bool) -> Terms:
        """One term for each frame, against the token that the transcript's alignment gives that frame.

        A target counts only if it is heard whole, so it is one term, with all other transcripts together as its rival.
        """
        if targeted:
            surprise = self.loss(outputs, labels)[:, None]
            gap = surprise + tf.math.log(-tf.math.expm1(-tf.maximum(surprise, 1e-6)))
            return Terms(gap, tf.ones_like(gap))
        posterior = tf.exp(outputs) - tf.cast(
            tf.transpose(_ctc(outputs, labels.tokens).gradient, [1, 0, 2]), tf.float32
        )
        aligned = tf.argmax(posterior, -1, tf.int32)
        right, wrong = choices.split(outputs, aligned)

        # A blank can at most delete a letter, so it is no rival. Another token inserts one, and a space inside a word
        # makes two word errors.
        alphabet = self._alphabet(outputs)
        rival = tf.reduce_max(tf.gather(wrong, [index for index, token in enumerate(alphabet) if token], axis=-1), -1)
        if " " not in alphabet or self.metric == "cer":
            return Terms(rival - right, tf.ones_like(right))
        space = alphabet.index(" ")
        splits = _inside_words(aligned, space, blank=len(alphabet))
        return Terms(tf.where(splits, outputs[..., space], rival) - right, tf.where(splits, 1.0, _OTHER_FRAMES))

    def grid(self, rank: int, value_range: tuple[Any, Any]) -> float | None:
        return 1 / FULL_SCALE if rank == 2 and value_range == (-1, 1) else None

    def _alphabet(self, outputs: tf.Tensor) -> list[str]:
        """What each output but the blank prints."""
        tokens = list(self.vocabulary)
        if len(tokens) == outputs.shape[-1]:
            del tokens[self.blank]
        space = next((token for token in _SPACES if token in tokens), None)
        return [" " if token == space else token if len(token) == 1 else "" for token in tokens]


def _tidy(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.strip(tf.strings.regex_replace(text, r"\s+", " "))


def _inside_words(aligned: tf.Tensor, space: int, blank: int) -> tf.Tensor:
    """Marks the blank frames that have a letter as their nearest token on both sides."""
    spoken = aligned != blank
    tokens = tf.pad(tf.ragged.boolean_mask(aligned, spoken).to_tensor(space), [[0, 0], [1, 1]], constant_values=space)
    passed = tf.cumsum(tf.cast(spoken, tf.int32), 1)
    before, after = (tf.gather(tokens, passed + offset, batch_dims=1) for offset in (0, 1))
    return ~spoken & (before != space) & (after != space)


def _ctc(outputs: tf.Tensor, tokens: tf.SparseTensor) -> Any:
    """The loss, and its gradient with time first. The op exponentiates scores, so float32 would fail below -87."""
    # The op refuses an empty transcript, but takes one that holds only the blank to mean the same.
    tokens, _ = tf.sparse.fill_empty_rows(tokens, outputs.shape[-1] - 1)
    return tf.raw_ops.CTCLoss(
        inputs=tf.cast(tf.transpose(outputs, [1, 0, 2]), tf.float64),
        labels_indices=tokens.indices,
        labels_values=tokens.values,
        sequence_length=tf.fill(tf.shape(outputs)[:1], tf.shape(outputs)[1]),
        ignore_longer_outputs_than_inputs=True,  # `read_labels` has the clearer message.
    )
