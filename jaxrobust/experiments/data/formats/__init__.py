"""One module for each way in which data are stored. Each turns files into a `Dataset`."""
