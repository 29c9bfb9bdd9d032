"""Whether the C extension, `_native`, was built."""

from importlib.util import find_spec

HAS_C = find_spec("opweave.kernels._native") is not None
NO_C_NOTICE = "opweave was installed without a C compiler, so its C kernels run as their slower NumPy twins"
