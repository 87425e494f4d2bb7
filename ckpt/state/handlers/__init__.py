"""The handlers of torch's own objects. Importing this registers them, the most general first."""

from ckpt.state.handler import register_handler
from ckpt.state.handlers.data.handler import DataHandler
from ckpt.state.handlers.modules import ModuleHandler
from ckpt.state.handlers.optimizers import OptimizerHandler
from ckpt.state.handlers.schedulers import SchedulerHandler
from ckpt.state.handlers.stateful import StatefulHandler
from ckpt.state.subclasses import SubclassHandler

register_handler(StatefulHandler())
register_handler(DataHandler())
register_handler(SubclassHandler())
register_handler(SchedulerHandler())
register_handler(OptimizerHandler())
register_handler(ModuleHandler())
