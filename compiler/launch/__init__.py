"""The launch program, which is what a plan runs, and the planner of its memory."""
