import re

import tfadv
from tests.docs import api
from tests.docs.pages import PAGES, text


def test_the_reference_is_current():
    assert text("docs/api.md") == api.render(), "Run: python -m tests.docs.api"


def test_it_has_every_exported_name_and_every_name_that_the_manual_uses():
    wanted = {
        f"{module.__name__}.{name}"
        for module in (tfadv, tfadv.data, tfadv.tasks, tfadv.threats)
        for name in module.__all__
    }
    modules = "|".join(name for name in tfadv.__all__ if isinstance(getattr(tfadv, name), type(tfadv)))
    for page in PAGES:
        wanted |= set(re.findall(rf"\btfadv\.(?!json\b)(?:(?:{modules})\.)?\w+", text(page)))
    assert wanted - set(re.findall(r"^#+ (.*)", text("docs/api.md"), re.MULTILINE)) == set()
