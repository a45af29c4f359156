from jaxrobust import attacks


class Bounded(attacks.MinSum):
    note: str = "own"
