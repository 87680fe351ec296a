from text_env import Episode, Outcome, Simulation, Task, tool


class Tank(Simulation):
    def start(self, seed: int) -> str:
        self.level = seed % 7
        return "Fill the tank to exactly 10 litres."

    @tool
    def pour(self, litres: int) -> Outcome:
        """Add water."""
        self.level += litres
        return Outcome(f"Level: {self.level}", done=self.level >= 10)

    def finish(self, episode: Episode) -> float:
        return float(self.level == 10)


task = Task(simulation=Tank)
