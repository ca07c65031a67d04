"""Rendering: the generators, the plan that divides a video into tasks, and the workers that run those."""
