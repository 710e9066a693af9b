"""Reading `evaluate`'s arguments into a model, a task, data and a plan."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv import data as datasets
from tfadv import tasks, threats, zoo
from tfadv.attacks import catalogue
from tfadv.attacks.apgd import Square
from tfadv.attacks.base import Attack
from tfadv.attacks.houdini import Houdini
from tfadv.attacks.noise import Noise
from tfadv.attacks.restart import Restart
from tfadv.attacks.white_box import WhiteBox
from tfadv.core.arguments import amount
from tfadv.engine import hardware
from tfadv.evaluation.effort import Effort
from tfadv.evaluation.fallbacks import plan_fallbacks
from tfadv.evaluation.plan import Plan, PlannedAttack, ScoredModel, unused
from tfadv.evaluation.scoring import Scorer
from tfadv.evaluation.search.transformations import search_transformations
from tfadv.evaluation.tabular.rows import Table
from tfadv.evaluation.windows import Window
from tfadv.tasks import Task
from tfadv.threats import Threat, ranges
from tfadv.training.adversarial import AdversarialTraining
from tfadv.victims import defenses as known_defenses
from tfadv.victims.victim import Victim
from tfadv.zoo.loading import load_model

DEFAULT_SET = "default"
_TABLE_BATCH = 2048
_BOX_SHARE = 0.8  # The search for a transformation gets this share of the calls, and the curve gets the rest.
_DEFAULT_TITLES = ("Houdini", "search")


def read_attacks(attacks: Any) -> dict[Any, Any]:
    """Reads the `attacks` argument into a dict of layers and names, by title or by position."""
    attacks = DEFAULT_SET if attacks is None else attacks
    if not isinstance(attacks, Mapping):
        attacks = dict(enumerate([attacks] if isinstance(attacks, Attack | str) else attacks))
    if not attacks:
        raise ValueError("attacks is empty. Leave it out to get the default set.")
    if wrong := [attack for attack in attacks.values() if not isinstance(attack, Attack | str)]:
        raise TypeError(f"attacks must hold tfadv attacks or their names, not {wrong[0]!r}.")
    return dict(attacks)


def read_victim(model: Any, attacks: Mapping[Any, Any], options: dict[str, Any]) -> Victim:
    """`options` are `Victim`'s. Where all are left out, they are those of the first attack that holds the model."""
    model = _loaded(model)
    if isinstance(model, AdversarialTraining):
        options = {name: model.victim_option(name) if given is None else given for name, given in options.items()}
        model = model.model
    own = [one.victim for one in attacks.values() if isinstance(one, WhiteBox) and one.victim.model is model]
    if own and all(given is None for given in options.values()):
        model = own[0]
    return Victim.of(model, *options.values()).snapshot()


def with_surrogate(victim: Victim, surrogate: Any, table: Table | None) -> Victim:
    """The victim to attack: with the table's packed columns as its inputs, and with the surrogate's gradients."""
    named = table and table.named
    shipped = named.victim(victim) if named else victim
    if surrogate is None:
        return shipped
    # A converted model's outputs have other names, so a name applies to the surrogate only if it has that one.
    lender = Victim(_loaded(surrogate), victim.preprocess, victim.output, victim.input)
    if isinstance(lender.output, str) and lender.output not in lender.output_names:
        lender.output = None
    lender = named.victim(lender) if named else lender.snapshot()
    lender.shipped = shipped
    return lender


def read_task_and_data(
    task: Any, data: Any, model: Any, victim: Victim, attacks: Mapping[Any, Any]
) -> tuple[Task, Any]:
    """Without a task, it is that of a zoo model, of the attacks or of the files, or else classification."""
    if task is None and isinstance(model, str) and model.startswith("zoo:"):
        task = zoo.task(model.removeprefix("zoo:"))
    holders = [attack for attack in attacks.values() if isinstance(attack, WhiteBox)]
    if task is None and holders:
        task = next((attack for attack in holders if attack.victim.model is victim.model), holders[0]).task
    task = task and tasks.resolve(task)
    if isinstance(data, str | os.PathLike):
        data = datasets.read(data, task and task.kind)
    if not isinstance(data, datasets.Dataset):
        return tasks.resolve(task, victim.model), data
    if task and task.kind not in (None, data.kind):
        raise ValueError(f"The task is {task.kind}, but this is {data.kind} data.")
    return task or tasks.for_data(data.kind), fit_to_model(data, victim)


def fit_to_model(data: datasets.Dataset, victim: Victim, *, resize: bool = True) -> datasets.Dataset:
    """The data set at the model's input size, with its classes checked against the model's."""
    shape = victim.likely_input_shape or victim.judged.likely_input_shape or data.input_shape
    probe = shape or ((None,) if data.sample_rate else (None, None, 3))
    if not resize:  # The victim fits images to itself.
        shape, probe = None, (*probe[:2], 3)
    if data.kind == "speech" or data.value_range is None:  # Their labels are checked as they are scored.
        return data.for_model(shape, None)
    usual_sizes = 16000 if data.sample_rate else 256, 256, 3
    x = tf.zeros([1, *(size or usual for size, usual in zip(probe, usual_sizes, strict=False))])
    return data.for_model(shape, victim.classes(x))


def read_value_range(given: Any, data: Any, attacks: Mapping[Any, Any], threat: Any) -> tuple[Any, Any]:
    """The caller's, or else the attacks', or else the files' own."""
    stated = [attack.value_range for attack in attacks.values() if isinstance(attack, Attack)]
    stated += [] if given is None else [ranges.read(given)]
    if any(other != stated[0] for other in stated):
        raise ValueError(f"The attacks and the data must share one value_range, but have {stated}.")
    if not stated and getattr(data, "value_range", None) is None:
        if not getattr(threat, "needs_value_range", True):
            return threats.value_range_for(threat, None)
        raise ValueError("Give value_range, such as value_range=(0, 255) beside epsilon=8; or attacks=.")
    return stated[0] if stated else ranges.read(data.value_range)


def read_threat(threat: Any, epsilon: Any, norm: Any, attacks: Mapping[Any, Any]) -> Threat:
    """The caller's, or else the largest of those that are of the first attack's kind."""
    layers = [attack.threat for attack in attacks.values() if isinstance(attack, Attack)]
    if len(layers) < len(attacks):
        given = threats.resolve(threat, epsilon, norm)
        layers = [given if isinstance(attack, str) else attack.threat for attack in attacks.values()]
    own = max((one for one in layers if one.name == layers[0].name), key=lambda one: one.epsilon)
    if any(one.transformation for one in layers) and list(attacks.values()) != [DEFAULT_SET]:
        raise ValueError("A threat that transforms the image has its own search. Give it as threat=, without attacks=.")
    if threat is not None:
        stated: dict[str, Any] = {"threat": (threats.resolve(threat, epsilon, norm).describe(), own.describe())}
    else:
        stated = {
            "epsilon": (epsilon, own.epsilon),
            "norm": (None if norm is None else threats.resolve(None, 0, norm).name, own.name),
        }
    for name, (value, theirs) in stated.items():
        if value is not None and value != theirs:
            raise ValueError(f"{name}={value} differs from the attacks' own, {theirs}. Leave it out.")
    return own


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the plan. The attributes are `evaluate`'s arguments, as the functions above have read them."""

    victim: Victim
    task: Task
    threat: Threat
    value_range: tuple[Any, Any]
    first_window: Window
    metrics: Sequence[str]
    batch_size: int | None
    stop_early: bool
    seed: int
    effort: Effort
    max_queries: float
    table: Table | None
    first_queries: Sequence[int]

    def plan(self, attacks: Mapping[Any, Any], defenses: Any, other_models: Any, curve: Any) -> Plan:
        first = next(self.first_window.stacks([0]))
        sample = first.x.astype(np.float32)
        victims = {("model", self.victim.name): self.victim}
        for defense in defenses if isinstance(defenses, list | tuple) else [defenses]:
            name, transform = known_defenses.resolve(defense, self.value_range, sample)
            victims["defense", unused(name, (name for _, name in victims))] = self.victim.behind(transform)
        other_models = other_models if isinstance(other_models, Mapping | list | tuple) else [other_models]
        for title, model in (
            other_models.items() if isinstance(other_models, Mapping) else ((None, m) for m in other_models)
        ):
            other = self._other_victim(model, title, sample, first.others)
            victims["other", unused(str(title or other.name), (name for _, name in victims))] = other

        has_default_set, own = DEFAULT_SET in attacks.values(), self._layers(attacks)
        for layer in own.values():
            layer.check_shape(tf.constant(first.x))
        models = [self._model(*key, victim, has_default_set, own, len(victims) > 1) for key, victim in victims.items()]
        threat, noise = self._usable(self.threat), Noise(**self._settings)
        grid = models[0].attacks[-1].layer.grid(first.x.ndim, self._dtype)
        extra = self._curve(curve, has_default_set and self.effort.is_full, grid)
        same_kind = [attack.threat.epsilon for attack in models[0].attacks if attack.threat.name == threat.name]
        return Plan(
            self.task,
            self.metrics,
            threat,
            self.value_range,
            models,
            self._planned("noise", noise, models[0].scorer, is_direct=False),
            has_default_set=has_default_set,
            budgets=sorted({*same_kind, *extra}),
            curve=extra,
            has_own_curve=curve is not None,
            grid=grid,
            effort=self.effort,
            seed=self.seed,
            max_queries=self.max_queries,
            first_queries=self.first_queries,
            table=self.table,
        )

    @property
    def _dtype(self) -> tf.DType:
        return tf.as_dtype(self.first_window.inputs[0].dtype)

    @property
    def _settings(self) -> dict[str, Any]:
        """The arguments of the attacks that `evaluate` makes itself."""
        return {"threat": self._usable(self.threat), "value_range": self.value_range, "seed": self.seed}

    @property
    def _batch_size(self) -> int:
        if self.table and not self.victim.is_remote:
            return self.batch_size or _TABLE_BATCH
        return self.batch_size or hardware.current().batch_size(self.first_window.inputs[0].size)

    def _usable(self, threat: Threat) -> Threat:
        return threat.for_integers() if self._dtype.is_integer else threat

    def _layers(self, attacks: Mapping[Any, Any]) -> dict[str, Attack]:
        """The attacks beside the default set, by their titles."""
        taken = _DEFAULT_TITLES if DEFAULT_SET in attacks.values() else ()
        own: dict[str, Attack] = {}
        for title, attack in attacks.items():
            if attack != DEFAULT_SET:
                layer = (
                    catalogue.build(attack, self.victim, self.task, **self._settings)
                    if isinstance(attack, str)
                    else attack
                )
                own[unused(title if isinstance(title, str) else type(layer).__name__, [*taken, *own])] = layer
        return own

    def _other_victim(self, model: Any, title: Any, sample: np.ndarray, others: Any) -> Victim:
        if self.table and self.table.named:
            other = self.table.named.victim(Victim(_loaded(model)))
        else:
            other = Victim(_loaded(model), input=self.victim.input).snapshot()
        other.label_width = self.victim.label_width
        if any(size not in (None, own) for size, own in zip(other.input_shape or (), sample.shape[1:], strict=False)):
            raise ValueError(
                f"The victim {title or other.name} takes {other.input_shape}, but the inputs are {sample.shape[1:]}. "
                "Put a Resizing layer in front of it."
            )
        other.prepare(sample, others)
        return other

    def _model(
        self, role: Any, name: str, victim: Victim, has_default_set: bool, own: dict[str, Attack], shares: bool
    ) -> ScoredModel:
        """`shares` says whether other models are scored on the evaluated one's adversarial inputs."""
        shares &= role == "model"
        scorer = Scorer(victim, self.task, batch_size=self._batch_size)
        if self.threat.transformation:
            search_layer = Square(victim, self.task, steps=int(_BOX_SHARE * self.effort.calls), **self._settings)
            only = self._planned("search", search_layer, scorer, is_shared=shares, search=search_transformations)
            return ScoredModel(role, name, scorer, [] if role == "other" else [only])
        attacks = self._default_set(scorer, shares) if has_default_set and role != "other" else []
        search = attacks[-1] if attacks else None
        for title, layer in own.items():
            is_direct = layer.victim is not None and layer.victim.is_same(self.victim)
            if role == "model" or (role == "defense" and is_direct):
                attacks.append(self._planned(title, layer, scorer, is_direct=is_direct, is_shared=shares))
        if not any(attack.access == "gradients" for attack in attacks):
            return ScoredModel(role, name, scorer, attacks)

        def fallback(title: str, layer: Attack, **flags: Any) -> PlannedAttack:
            return self._planned(unused(title, own), layer, scorer, follows_others=True, **flags)

        @functools.cache
        def for_metric(metric: str) -> ScoredModel | None:
            if (task := self.task.for_metric(metric)) is None:
                return None
            return dataclasses.replace(self, task=task)._model(role, name, victim, True, {}, False)

        fallbacks = plan_fallbacks(victim, self.task, self.effort, self.max_queries, self._settings, fallback)
        return ScoredModel(role, name, scorer, attacks, fallbacks, search, for_metric)

    def _default_set(self, scorer: Scorer, shares: bool) -> list[PlannedAttack]:
        """Houdini and the search. Houdini is the search's first restart, unless other models need a full run of it."""
        (first, second), victim = _DEFAULT_TITLES, scorer.victim
        search = self._planned(second, Restart(victim, self.task, **self._settings), scorer, follows_others=True)
        if not shares:
            return [search.renamed(first), search]
        houdini = Houdini(victim, self.task, steps=20 if self.task.is_right_or_wrong else 40, **self._settings)
        return [self._planned(first, houdini, scorer, is_shared=True, follows_others=True), search]

    def _planned(
        self, title: str, layer: Attack, scorer: Scorer, is_direct: bool = True, **flags: Any
    ) -> PlannedAttack:
        victim = scorer.victim if is_direct else None
        can_stop = victim and isinstance(layer, WhiteBox) and layer.scores_iterate and layer.task == self.task
        # An example that stopped at the edge of failure would flatter any other model that it is shown to.
        stop_early = bool(self.stop_early and self.task.stops_early and can_stop and not flags.get("is_shared"))
        threat = self._usable(layer.threat)
        # The default attacks have a search for each metric. A named one goes on until all are at their worst.
        metrics = () if flags.get("follows_others") else self.metrics
        return PlannedAttack(title, layer, threat, victim, scorer, metrics, stop_early, **flags)

    def _curve(self, curve: Any, by_default: bool, grid: float | None) -> list[float]:
        epsilon = self._usable(self.threat).epsilon
        if curve is None:
            budgets = [float(self.threat.usable(epsilon * share)) for share in self.threat.curve_shares if by_default]
            if grid and self.threat.is_in_input_units:
                budgets = [budget // grid * grid for budget in budgets]
        else:
            given = (amount("A point of the curve", value, self.threat.epsilon) for value in np.ravel(curve).tolist())
            budgets = [self._usable(self.threat.with_epsilon(budget)).epsilon for budget in given]
        return sorted({budget for budget in budgets if 0 < budget < epsilon})


def _loaded(model: Any) -> Any:
    return load_model(model) if isinstance(model, str | os.PathLike) else model
