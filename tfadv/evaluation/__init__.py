import lazy_loader

# `tfadv.defenses` and `tfadv.perceptibility` find their modules here.
__getattr__ = lazy_loader.attach(__name__, ["defenses", "perceptibility"])[0]
