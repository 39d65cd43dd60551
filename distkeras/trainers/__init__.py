"""The trainers that users construct. Each checks its options, and turns them into a `RunSpec`."""

from distkeras.trainers.adag import ADAG, AGN
from distkeras.trainers.asynchronous import Asynchronous
from distkeras.trainers.averaging import AveragingTrainer, DiLoCo
from distkeras.trainers.downpour import DOWNPOUR
from distkeras.trainers.dynsgd import DynSGD
from distkeras.trainers.elastic import AEASGD, EAMSGD
from distkeras.trainers.ensemble import EnsembleTrainer
from distkeras.trainers.forecast import Forecast
from distkeras.trainers.synchronous import AllReduce, SingleTrainer

__all__ = [
    "ADAG",
    "AEASGD",
    "AGN",
    "DOWNPOUR",
    "EAMSGD",
    "AllReduce",
    "Asynchronous",
    "AveragingTrainer",
    "DiLoCo",
    "DynSGD",
    "EnsembleTrainer",
    "Forecast",
    "SingleTrainer",
]
