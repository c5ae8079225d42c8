"""The typed DAG that describes a step. It depends on nothing else in symopt."""
