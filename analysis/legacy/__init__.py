"""What copies of the notebooks of version 0.1, and programs written for it, still rely on.

It is a layer over the rest of the package, and the shipped notebooks use none of it.
"""
