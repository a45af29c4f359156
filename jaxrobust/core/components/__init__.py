"""The base classes of rules and attacks, their context, and chains."""
