"""The commands that read a finished run."""

eval_command = predict_command = export_command = report_command = None
