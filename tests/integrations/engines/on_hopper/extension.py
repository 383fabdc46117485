"""What a worker imports for `--worker-extension-cls`: random weights, and the faults that FAULTS names."""

import os

from benchmarks.serving import models
from tests.integrations.engines.vllm import faults

models.register_loader()
for name in os.environ.get("FAULTS", "").split():
    getattr(faults, name)()


class Nothing:
    pass
