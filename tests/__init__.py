import os

import torch

# Triton reads this when it is imported, which importing PyG does.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.device_count() else "1")
