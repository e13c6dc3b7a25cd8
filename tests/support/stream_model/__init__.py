"""The package's own code for streams, on a model of the driver and in virtual time."""
