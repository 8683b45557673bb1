"""Habitat and the built-in simulator, behind one interface."""

from navigation.simulators.simulator import Simulator, SimulatorError, SimulatorSettings, is_builtin

__all__ = ["Simulator", "SimulatorError", "SimulatorSettings", "is_builtin"]
