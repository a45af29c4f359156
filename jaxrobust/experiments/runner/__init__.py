"""From a resolved config to a trained run, alone or in a sweep."""
