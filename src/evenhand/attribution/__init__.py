"""Attribution of target probabilities to FFN neurons, and selection of the neurons that cause a bias."""
