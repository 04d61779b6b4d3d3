"""The commands, each with its settings and its stage."""

# command: (its settings in thinktrim.configs, the module whose `main` takes them)
COMMANDS = {
    "run": ("run:RunConfig", "stages.run"),
    "sweep": ("sweep:SweepConfig", "stages.sweep"),
    "sweep-aime": ("sweep:AimeSweepConfig", "stages.sweep"),
    "fit": ("fit:FitConfig", "regressor.fit"),
    "solve": ("solve:SolveConfig", "regressor.solve"),
    "dpo": ("dpo:DpoConfig", "fine_tuning_dpo.fine_tuning"),
    "distill": ("distill:DistillConfig", "rp_opsd.train"),
    "evaluate": ("evaluate:EvaluateConfig", "rp_opsd.evaluate"),
    "report": ("report:ReportConfig", "report.comparison"),
    "serve": ("serve:ServeConfig", "serve.server"),
    "grade": ("grade:GradeConfig", "stages.grade"),
    "download": ("hub:DownloadConfig", "stages.download"),
    "problems": ("data:ProblemsConfig", "data.problems.show"),
}
