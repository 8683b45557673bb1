"""The settings of each kind of stage.

A stage names each input by an earlier stage, an entry of the recipe's `data`, or the path of an output.
"""
