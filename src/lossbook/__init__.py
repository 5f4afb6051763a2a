"""lossbook"""
