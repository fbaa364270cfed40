import os
import sys

# JAX would otherwise reserve three quarters of the GPU, which it shares here with PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

try:
    from jbn.bench.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"{error}. The benchmark needs jbn's 'examples' extra: pip install '.[examples]'")

sys.exit(main())
