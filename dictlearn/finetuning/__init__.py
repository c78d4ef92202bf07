"""Fine-tune a trained dictionary on the KL divergence of the spliced model."""
