"""Branch and bound: on parameters, on ReLUs and on corners."""
