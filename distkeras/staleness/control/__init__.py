"""The loop against collapse, in NumPy alone: `watch` is its sensor, `pace` its controller, and `gain` its lever."""
