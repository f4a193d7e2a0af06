"""The method `consolidation`: leave-one-out, annealed EM for a mixture of multinomials.

`fitting` has the stages in order, and `em` the EM loop that all of them use. `selection` chooses the number of clusters
from a validation curve, and `search` reaches it by backward elimination.
"""
