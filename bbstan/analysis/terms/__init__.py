"""The log density as a sum of terms: `splitting` finds them, and `normal_form` writes each as a product."""
