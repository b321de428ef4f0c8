"""Keep finished work under the code that made it and the values that it read.

One mechanism serves live kernels, papermill and sweeps; docs/exploring.md describes it.
"""
