"""The study: its networks, figures, scorecard and report."""
