"""The `delegation` task: an orchestrator hands out work to simulated specialists."""
