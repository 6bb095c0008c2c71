"""Schedules for model layers: stages declare their placements, and get their collectives once."""

from collectives.layers.mapping import ParallelMapping
from collectives.layers.norm import all_reduce_rms_norm, rms_norm
from collectives.layers.places import Place
from collectives.layers.schedule import Schedule, ScheduleStep
from collectives.layers.stages import Junction, Stage

__all__ = [
    "Junction",
    "ParallelMapping",
    "Place",
    "Schedule",
    "ScheduleStep",
    "Stage",
    "all_reduce_rms_norm",
    "rms_norm",
]
