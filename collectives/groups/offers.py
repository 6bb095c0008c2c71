from collectives.groups.agreeing.offers import refuse_traced as refuse_traced
