"""Loading a saved model."""

from pyg_sage_ext.io.atomic import PathLike
from pyg_sage_ext.io.storage.model import read_model
from pyg_sage_ext.training.module import SAGEModule
from pyg_sage_ext.training.tasks.link import LinkSAGE
from pyg_sage_ext.training.tasks.node import SupervisedSAGE
from pyg_sage_ext.training.tasks.walk import UnsupervisedSAGE


def load(directory: PathLike) -> SAGEModule:
    """Return the model in `directory`, on the CPU and in evaluation mode. No stored code is run."""
    return read_model(
        directory, {cls.task_name: cls for cls in (SupervisedSAGE, UnsupervisedSAGE, LinkSAGE)}
    )
