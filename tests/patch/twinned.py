"""Pairs of torch's optimizers, of which one is to step under `patch`."""

from support import clones, random_params

MATRICES = ((3, 5), (33, 65))


def twins(make, params=None):
    params = params or random_params(shapes=MATRICES)
    return make(params), make(clones(params))
