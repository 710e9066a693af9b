import lazy_loader

# `tfadv.audio` finds its module here. It is imported on first use, since SciPy is slow to load.
__getattr__ = lazy_loader.attach(__name__, ["audio"])[0]
