// How predictions and a model's figures cross to Python.
#pragma once

#include <cotan/predictions.h>

#include "conversions.h"

COTAN_RECORD(cotan::Prediction, Prediction, it.label, it.probability, it.values);
COTAN_RECORD(cotan::ClassReport, ClassReport, it.label, it.examples, it.precision, it.recall);
COTAN_RECORD(cotan::TargetReport, TargetReport, it.name, it.mean_absolute_error, it.root_mean_square_error);
COTAN_RECORD(cotan::Evaluation, Evaluation, it.loss, it.accuracy, it.classes, it.targets);
