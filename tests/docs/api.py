"""Writes docs/api.md from the docstrings: python -m tests.docs.api

Only what tfadv's own source says goes in, and no annotations, so the page is the same on every Python and Keras.
"""

import inspect
import re
import textwrap

import tfadv
from tests.docs.pages import ROOT
from tfadv.attacks.base import Attack
from tfadv.attacks.nrdm_presets import Recipe
from tfadv.attacks.stepping import Stepping
from tfadv.attacks.white_box import WhiteBox
from tfadv.report.results import Comparison

PAGE = ROOT / "docs/api.md"
# Other packages of tfadv import these from modules that have no `__all__`.
INTERNAL = {"tfadv.audio.address", "tfadv.audio.encode", "tfadv.audio.is_16_bit", "tfadv.defenses.resolve"}
# Other packages of tfadv call these methods, and users need not.
INTERNAL_METHODS = {
    "perturb",
    "read_batch",
    "allowed",
    "grid",
    "check_shape",
    "input_shape",
    "network_shape",
    "source",
    "objective_gradient",
    "copy",
    "copy_for_export",
    "perturb_in_export",
    "forget_traces",
    "against",
    "reach",
    "victim_option",
}
# Not exported, but public docstrings and results refer to them.
UNEXPORTED = (Attack, WhiteBox, Stepping, Recipe, Comparison)
HEAD = """\
# API reference

`python -m tests.docs.api` writes this page from the docstrings. An attack also takes the arguments of what
it extends."""


def sections():
    """Maps each heading to its docstring and to its objects by name."""
    top = public("tfadv", tfadv)
    attacks = {name: item for name, item in top.items() if inspect.isclass(item) and issubclass(item, Attack)}
    modules = {name: item for name, item in top.items() if inspect.ismodule(item)}
    return {
        "Evaluating, training and models": ("", {name: top[name] for name in top if name not in attacks | modules}),
        "Attacks": ("", attacks),
        "Bases and results": ("", {item.__name__: item for item in UNEXPORTED}),
        **{name: (module.__doc__, public(name, module)) for name, module in modules.items()},
    }


def public(prefix, module):
    own = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    names = sorted(getattr(module, "__all__", own), key=str.lower)
    found = {f"{prefix}.{name}": getattr(module, name) for name in names if not name.startswith("_")}
    return {name: item for name, item in found.items() if name not in INTERNAL}


def is_ours(item):
    return item.__module__.startswith("tfadv.")


def signature(name, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls", "_cls")]
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in given])}"


def fenced(language, code):
    return f"```{language}\n{code}\n```"


def prose(docstring):
    """Yields the paragraphs of a Google-style docstring as Markdown."""
    for paragraph in filter(None, inspect.cleandoc(docstring or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield fenced("pycon", paragraph)
        elif title.endswith(":") and body.startswith("    "):
            yield "Arguments:" if title == "Args:" else title
            entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?! )", textwrap.dedent(body)))
            yield "\n".join(f"- `{names.replace(', ', '`, `')}`: {meaning}" for names, _, meaning in entries)
        else:
            yield paragraph


def members(cls):
    """Properties and documented methods. What overrides a documented method of ours is described there."""
    for name, member in vars(cls).items():
        inherited = [base for base in cls.__mro__[1:] if name in vars(base)]
        if (name.startswith("_") and name != "__call__") or any(map(is_ours, inherited)):
            continue
        if name in INTERNAL_METHODS or (cls, name) == (tfadv.Scorer, "score"):
            continue
        if isinstance(member, property) and (member.__doc__ or not inherited):
            yield name, member.__doc__
        elif inspect.isfunction(function := getattr(member, "__func__", member)) and function.__doc__:
            yield signature(name, function), function.__doc__


def entry(name, item, names):
    yield f"### {name}"
    if not callable(item):
        yield f"`{item!r}`"
        return
    is_class = inspect.isclass(item)
    maker = item if not is_class else item.__new__ if issubclass(item, tuple) else item.__init__
    if inspect.isfunction(maker):
        yield fenced("text", textwrap.fill(signature(name, maker), 100, subsequent_indent="    "))
    if is_class and (base := next((base for base in item.__mro__[1:] if base in names), None)):
        yield f"Extends {link(names[base], names)}."
    if not (item.__doc__ or "").startswith(f"{item.__name__}("):  # Python makes one up for a dataclass.
        yield from prose(item.__doc__)
    found = dict(members(item)) if is_class and not issubclass(item, Stepping) else {}
    if bare := [f"`{member}`" for member, docstring in found.items() if not docstring]:
        yield f"Properties: {', '.join(bare)}."
    for member in filter(found.get, found):
        yield f"**`{item.__name__}.{member}`**"
        yield from prose(found[member])


def link(name, names):
    """GitHub numbers the anchors of headings that differ only in case."""
    twins = [other for other in names.values() if other.lower() == name.lower()]
    number = f"-{twins.index(name)}" if twins.index(name) else ""
    return f"[`{name.rpartition('.')[2]}`](#{name.lower().replace('.', '')}{number})"


def render():
    found = sections()
    names = {item: name for _, items in found.values() for name, item in items.items()}
    index = (f"| {title} | {', '.join(link(name, names) for name in items)} |" for title, (_, items) in found.items())
    parts = [HEAD, "\n".join(["| group | names |", "|---|---|", *index])]
    for title, (docstring, items) in found.items():
        parts += [f"## {title}", *prose(docstring)]
        parts += [part for name, item in items.items() for part in entry(name, item, names)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
