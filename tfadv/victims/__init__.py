"""Users' models behind one calling convention."""

import lazy_loader

# `tfadv.defenses` finds its module here.
__getattr__ = lazy_loader.attach(__name__, ["defenses"])[0]
