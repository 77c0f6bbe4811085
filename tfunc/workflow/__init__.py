"""One function per command, from files to files. Each imports TensorFlow only when needed."""

from tfcommon.data.loader import FileOptions
from tfcommon.runs.job import Job
from tfunc.io.pair_discovery import find_pairs
from tfunc.models.run import Draws
from tfunc.workflow.evaluation import Trial, compare, evaluate
from tfunc.workflow.exporting import export
from tfunc.workflow.joining import join
from tfunc.workflow.refitting import calibrate, distil
from tfunc.workflow.training import train
from tfunc.workflow.translation import translate

__all__ = [
    "Draws",
    "FileOptions",
    "Job",
    "Trial",
    "calibrate",
    "compare",
    "distil",
    "evaluate",
    "export",
    "find_pairs",
    "join",
    "train",
    "translate",
]
