"""The LightningModule, and what keeps a run safe while Lightning trains it."""
