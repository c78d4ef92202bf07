"""Attribution graphs and QK attribution, after Ameisen et al. (2025) and Kamath et al. (2025)."""
