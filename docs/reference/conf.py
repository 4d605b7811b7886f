"""Sphinx builds the API reference from the docstrings of the public names."""

import attnlayers

project, release = "attnlayers", attnlayers.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"  # the docstrings mark code as Markdown does
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    # Members are inherited from our private bases, and not from these.
    "inherited-members": "Module, Linear, RuntimeError, BaseException, ParallelStyle, QuantizationConfigMixin",
    "exclude-members": "extra_repr, training, quant_method",
}
autodoc_member_order = "bysource"
