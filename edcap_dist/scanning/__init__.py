"""From a grid and a model to counts: plan, worker, store and reducer."""
